name: gpt
_target_: snaplaunch.tasks.gpt.GPT
layers: 2
heads: 4
width: 128
dropout: 0.05
