# Three checkout pages, judged on conversion and on revenue per visitor. The visits are made up.
title: Which checkout earns the most?
data: checkouts.csv  # page, bought, spend; spend is empty where nothing was bought
define:
  revenue: conversion * basket  # per visitor, for each page
prior:
  conversion[page]: Beta(2, 18)
  basket[page]: InverseGamma(3, 80)  # the mean order, thought to be about 40
likelihood:
  bought: Bernoulli(conversion[page])
  spend: Exponential(scale=basket[page]) if bought == 1
queries:
  conversions: posterior(conversion)
  converts_best: best(conversion)
  revenues: posterior(revenue)
  earns_most: best(revenue)  # the expected loss is in money per visitor
