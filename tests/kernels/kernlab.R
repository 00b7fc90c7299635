# Writes kernlab.csv, the reference values of test_catalogue.py:  Rscript kernlab.R > kernlab.csv
# The points are non-negative, because only there is kernlab's spline the same as ours.
library(kernlab)
X <- rbind(c(0.31, 1.72, 0.05), c(1.44, 0.26, 0.93), c(0.87, 0.91, 2.16), c(2.38, 1.15, 0.62),
           c(0.00, 0.48, 1.37), c(0.31, 1.72, 0.05))
kernels <- list(
  "Linear()" = vanilladot(),
  "Polynomial(3, 0.4, 0.8)" = polydot(3, 0.4, 0.8),
  "Tanh(0.3, -0.6)" = tanhdot(0.3, -0.6),
  "RBF(0.45)" = rbfdot(0.45),
  "LaplaceRBF(1.3)" = laplacedot(1.3),
  "ANOVA(0.6, 3)" = anovadot(0.6, 3),
  "Bessel(1.9, 2, 1)" = besseldot(1.9, 2, 1),
  "Bessel(14, 1.5, 3)" = besseldot(14, 1.5, 3),
  "Spline()" = splinedot()
)
line <- function(name, values) cat(sprintf('"%s",%s\n', name, paste(sprintf("%.17g", values), collapse = ",")))
line("X", t(X))
rows <- seq_len(nrow(X))
for (name in names(kernels)) {
  line(name, outer(rows, rows, Vectorize(function(i, j) kernels[[name]](X[i, ], X[j, ]))))
}
