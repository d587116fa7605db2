"""Compute the distribution of an expression of random variables: in closed form, by quadrature or by Monte Carlo.

The entry points are `dispatch.ExpressionDistribution` and `monte_carlo.MonteCarloDistribution`. Throughout the package,
a *batch shape* ends in ``(node_count, row_count)``, either of which may be 1 for broadcasting. A *node* is a quadrature
point or a draw of a fit. Integration points are added as new leading axes. The *normal score* of a value ``x`` is the
standard normal quantile of ``cdf(x)``.
"""
