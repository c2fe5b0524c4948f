"""Data. A reader turns what the user gives into a table of `Items`, and all else is a function of that table.

readers.py      a name, a folder, a label table or a program's data -> `Items`, each with its record (records.py)
splitting.py    `Items` -> `Splits`, by the model's `History` and the clusters of repeat shots (similar.py)
survey.py       what the items show: their pixel range and shapes
inputs.py       an item -> its views, or its evaluation input
workers.py      guards the processes that read those

In a step, a streamed file goes by the flat program's `TrainingBatches` -> `Items.read_views` -> `Items.image`, which
takes its pixels from cache.py or else from images.py. Small images are in memory, and go to `augment.make_view`.
"""
