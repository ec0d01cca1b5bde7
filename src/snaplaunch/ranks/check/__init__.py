"""The check: is this the run that we left?

It compares what set-up has built (`set_up`), the restored state (`state`), and the steps that the
last attempt had trained past its checkpoint (`steps`). `checker` judges and reports.
"""
