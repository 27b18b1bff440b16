"""Sample cases, in a module for each family. Importing one registers its cases."""

from msjax.verify.samples import conv, layout, loss, lstm, norm, pointwise, pool  # noqa: F401
