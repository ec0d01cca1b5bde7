name: sine
_target_: curves.sine
frequency: ${frequency}
