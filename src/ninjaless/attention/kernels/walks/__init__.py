"""Each pattern's walk, as the functions that `arguments.Walk` lists. Every kernel has the same loop:

    block = walk.locate(walk, program)
    cursor = walk.start(walk, block)
    for _ in range(block.steps):
        ... walk.own(...) against walk.visited(...), then walk.mask(...)
        cursor = walk.advance(walk, block, cursor)

The functions are compile-time arguments, so they are inlined, and a kernel names no pattern. `rows` and `columns`
number the tokens of the own and the visited box. Callers pass them in because Gluon must give them a layout.
"""
