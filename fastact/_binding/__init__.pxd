# The sources of fastact._core, which includes the .pxi files in this directory.
