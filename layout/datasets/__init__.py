"""Reading and writing of image datasets with annotations."""
