"""Steps of the gate."""

from calibrant.evaluate import reference
from calibrant.gate import accuracy, depth, shards, speed, verdict
from calibrant.tasks.step import Step

reference_outputs = Step("reference", reference.reference_outputs)
run_shard = Step("validate", shards.run_shard)
measure_accuracy = Step("accuracy", accuracy.measure_accuracy)
measure_depth = Step("depth", depth.measure_depth)
measure_speed = Step("speed", speed.measure_speed, lasting=speed.speed_passed, local=True)
judge = Step("verdict", verdict.judge)
