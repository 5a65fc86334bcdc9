# Writes penalties.json. Run it in this folder.
suppressMessages({library(glmnet); library(VGAM); library(jsonlite)})
set.seed(1)
n <- 120
x <- round(matrix(rnorm(n * 8), n) * rep(1:8, each = n) + rnorm(n), 3)
latent <- x[, 1] - 0.3 * x[, 2] + 0.1 * x[, 5] + rlogis(n)
y <- findInterval(latent, quantile(latent, 1:4 / 5))
net <- function(alpha, standardize) {
  fit <- glmnet(x, y > 1, "binomial", alpha = alpha, lambda = c(0.1, 0.03, 0.005), standardize = standardize,
                control = list(thresh = 1e-18, maxit = 1e7))
  first <- glmnet(x, y > 1, "binomial", alpha = alpha, standardize = standardize)$lambda[1]
  list(l1_ratio = alpha, standardize = standardize, lambda = fit$lambda, first = first, coef = t(as.matrix(coef(fit))))
}
table <- data.frame(y = ordered(y), x1 = x[, 1], x2 = x[, 2])
constrained <- function(family, scores) {
  constraints <- list("(Intercept)" = diag(4), x1 = cbind(1, scores), x2 = matrix(1, 4))
  fit <- vglm(y ~ x1 + x2, family, table, constraints = constraints, epsilon = 1e-13, maxit = 200)
  list(scores = scores, loglik = logLik(fit), slopes = unname(-coef(fit, matrix = TRUE)["x1", ]))
}
answers <- list(
  x = x, y = y, glmnet = list(net(1, TRUE), net(0.4, TRUE), net(1, FALSE)),
  cumulative = list(constrained(cumulative, 1:4), constrained(cumulative, c(0, 0, 0, 1))),
  continuation = list(constrained(sratio, c(0, 1, 3, 7)))
)
write_json(answers, "penalties.json", digits = 12, auto_unbox = TRUE)
