"""Data. A reader turns what the user gives into a table of `Items`, and all else is a function of that table.

readers.py      a name, a folder, a label table or a program's data -> `Items`, each with its record (records.py)
splitting.py    `Items` -> `Splits`, by the model's `History` and the clusters of near-duplicates (similar.py)
survey.py       what the items show: their pixel range and shapes
inputs.py       an item -> its views, or its evaluation input
loader.py       those, in batches
"""
