"""Which rows and columns each value rests on, and the steps that made it, for its owners to read.

It follows from the commands alone, and never from a private value. The rows that it counts are an
upper bound. Whether a result could be single rows is an estimate, which a script can evade.

    id_maps      Sets of rows or columns, and which one belongs to each element of a tensor.
    dependence   What one value rests on.
    rules        How that changes with each kind of op.
    risks        When a value may tell of few rows.
    on_shares    The kind of each primitive.
    on_pointers  The kind of each ATen op.
    steps        The steps behind a value, and their listing.
    share_steps, pointer_steps
                 A primitive, and an ATen op, as such a step.
    step_text    Slices and constants as text.
    record       A value's dependence and steps, and their form in a message or a save.
    findings     What an owner is told of a release.
"""
