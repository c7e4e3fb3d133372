"""The intermediate representation: scalar nodes, stages, kernels, and their printer.

A `Value` is one version of one storage, as in SSA form, and a `Stage` is `value[index] =
expression` over some loops. Indices are flat and count elements, so every layout op is a
composition of indices. Lowering builds a `Graph` of stages and library calls. The passes group the
stages into `Kernel`s and give each a tile, and a code generator prints those.
"""
