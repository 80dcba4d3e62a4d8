"""Opens a data set in any supported layout as a `source.Source`.

`scanner` lists the files. `discovery` and the readers in `formats/` add each
image to a `dataset_index.DatasetIndex`, and `labels/` assigns its class, split
and caption. `factory` divides the result into training and validation splits.
"""
