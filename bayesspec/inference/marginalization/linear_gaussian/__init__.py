"""Marginalization of the variables that enter normal means linearly, and of the scale that they may share.

A *coefficient* is such a variable. `equations` writes priors and likelihood factors as weighted linear equations,
`row_compression` reduces their rows, `column_layout` assigns columns, `least_squares` computes the QR factorization,
`qr_factor` reads the posterior from it, and `solver` ties these together.

A *subproblem* is one independent least-squares problem: a `by` group, or a level of the scale variable. A *nesting
level* is one depth of nested grouping, such as classes within schools, whereas a *level* is one class or one school.
"""
