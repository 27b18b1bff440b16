from importlib import resources

from tests.helpers import python


def test_importing_is_lazy():
    code = "import sys, msjax, msjax.schema, msjax.cli; print({'jax', 'flax'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


def test_without_flax_nnx_says_what_to_install():
    result = python("-c", "import sys; sys.modules['flax'] = None; import msjax.nnx")
    assert 'pip install ".[flax]"' in result.stderr


def test_the_package_is_typed():
    assert resources.files("msjax").joinpath("py.typed").is_file()


def test_loading_every_name_changes_no_setting_and_starts_no_backend():
    code = """if True:
        import jax, msjax
        before = dict(jax.config.values)
        for name in dir(msjax):
            getattr(msjax, name)
        print(dict(jax.config.values) == before)
        jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend runs
    """
    result = python("-c", code)
    assert (result.stdout, result.returncode) == ("True\n", 0), result.stderr
