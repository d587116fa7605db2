# Step 13: a straight line. The data are made up.
# Under these improper priors the answers match least squares.
title: Hours of study and exam marks
data:
  hours: [2, 4, 5, 7, 8, 10, 11, 13, 15, 16]
  mark: [44, 55, 49, 61, 58, 71, 66, 72, 84, 79]
prior:
  intercept: Flat()
  slope: Flat()
  sigma: LogFlat()
likelihood:
  mark: Normal(intercept + slope * hours, sd=sigma)
queries:
  marks_per_hour: posterior(slope)
  average_at_twelve: interval(intercept + slope * 12)
  one_student_at_twelve: interval(predictive(mark, hours=12))  # wider: it adds one student's scatter
  outlier: check(mark, statistic=min)
