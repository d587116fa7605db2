# Step 12: groups that learn from each other. The counts are made up.
# A player with few attempts is pulled far towards the team's rate, and one with many hardly moves.
title: Free throws
data:
  player: [A, B, C, D, E, F, G, H]
  made: [3, 41, 12, 0, 66, 19, 8, 27]
  attempts: [3, 60, 25, 2, 80, 30, 10, 50]
prior:
  team: Beta(2, 2)
  likeness: LogNormal(log(20), sd=1)  # how many attempts the team's rate is worth
  skill[player]: Beta(team * likeness, (1 - team) * likeness)
likelihood:
  made: Binomial(attempts, skill[player])
queries:
  skills: posterior(skill)
  team_rate: posterior(team)
  newcomer: predictive(made, player="new", attempts=10)
