"""Files that hold a whole volume as one block of voxels: NIfTI, NRRD and MetaImage."""
