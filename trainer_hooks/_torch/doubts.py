"""What the PyTorch hook says in the log and in the report when it cannot tell."""

NO_COUNT = (
    "{} was restored but does not count its steps, and this run has no note of the checkpoint. The"
    " report cannot tell which steps were done again, and counts none. Pass first_step= to"
    " measure()."
)
NO_START = (
    "The PyTorch hook cannot tell where steps start, because it sees neither a batch nor a forward"
    " pass. All unmarked time between two updates counts as a step, and a hang is found late. Pass"
    " measure() the model that the loop calls, or mark the loading of a batch with"
    ' measurement.phase("data_loading").'
)
NO_UPDATE = (
    "The PyTorch hook saw batches but no optimizer.step(), so it cannot tell what the steps were."
    " Pass measure() the optimizer that the loop steps. If the step is replayed from a CUDA graph,"
    " use trainer_hooks.loop."
)
LOADER_NOT_READ = (
    "The loop does not read the loader that measure() returned, so the PyTorch hook cannot tell how"
    " long it waits for data. Call measure() last, after accelerator.prepare() and the like, and"
    " iterate over its result."
)
SEVERAL_LOOPS = (
    "Optimizers from separate calls of measure() take turns, and only one loop's steps are counted."
    " If they share a step, pass them as a list to one call."
)
UPDATES_IN_PHASE = (
    "The optimizer keeps stepping inside a phase, so those updates are not counted as steps. A"
    " phase is for time that is not training: end it before the training loop."
)
