"""`bar doctor`: checks the installation and the accelerators."""
