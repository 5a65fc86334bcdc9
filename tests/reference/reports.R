# Write reports.json and reports.csv: means, comparisons, effects and tests of a simulated trial. Run it in this folder.
suppressPackageStartupMessages({
  library(ordinal)
  library(emmeans)
  library(marginaleffects)
  library(rms)
})
set.seed(1)
n <- 400
d <- data.frame(arm = sample(c("a", "b", "c"), n, TRUE, c(0.5, 0.3, 0.2)), site = sample(c("p", "q"), n, TRUE, c(0.7, 0.3)),
                x = round(rnorm(n, 1), 3), dose = round(pmax(rexp(n) - 0.3, 0), 3), g = rep(1:80, each = 5))
latent <- with(d, 0.7 * (arm == "b") - 0.5 * (arm == "c") * (site == "q") + 0.6 * x - 0.2 * x^2 + rnorm(80)[g]) + rlogis(n)
d$y <- findInterval(latent, c(-1, 0.3, 1.5)) + 1
d$value <- round(exp(latent / 3), 2)
write.csv(d, "reports.csv", row.names = FALSE, quote = FALSE)
d <- transform(d, y = factor(y, ordered = TRUE), arm = factor(arm), site = factor(site))
tight <- clm.control(gradTol = 1e-10)
fixed <- clm(y ~ arm * site + x, data = d, control = tight)
mixed <- clmm(y ~ arm * site + x + (1 | g), data = d, control = clmm.control(gradTol = 1e-6))

# Each table holds estimates, errors and, for comparisons, p-values and the upper ends of intervals.
listed <- function(grid, ...) {
  s <- as.data.frame(summary(grid, infer = TRUE, ...))
  list(estimate = s[[which(names(s) == "SE") - 1]], se = s$SE, p_value = s$p.value, upper = s$asymp.UCL)
}
of_emmeans <- function(fit) {
  latent <- emmeans(fit, ~arm)
  probs <- emmeans(fit, ~ arm | y, mode = "prob")
  list(latent = listed(latent), probability = listed(probs), cumulative = listed(emmeans(fit, ~ arm | cut, mode = "cum.prob")),
       exceedance = listed(emmeans(fit, ~ arm | cut, mode = "exc.prob")), mean = listed(emmeans(fit, ~arm, mode = "mean.class")),
       tukey = listed(pairs(latent, reverse = TRUE)), holm = listed(pairs(latent, reverse = TRUE), adjust = "holm"),
       bonferroni = listed(emmeans::contrast(latent, "trt.vs.ctrl"), adjust = "bonferroni"),
       sidak = listed(emmeans::contrast(latent, "consec"), adjust = "sidak"), fdr = listed(pairs(latent, reverse = TRUE), adjust = "fdr"),
       probability_tukey = listed(pairs(probs, reverse = TRUE)),
       by_site = listed(pairs(emmeans(fit, ~ arm | site), reverse = TRUE)))
}
plain <- function(table) list(estimate = table$estimate, se = table$std.error)
effects <- list(
  predictions = plain(avg_predictions(fixed, variables = "arm", numderiv = "richardson")),
  comparisons = plain(avg_comparisons(fixed, variables = "arm", numderiv = "richardson")),
  by_site = plain(avg_comparisons(fixed, variables = "arm", by = "site", numderiv = "richardson")),
  slopes = plain(avg_slopes(fixed, variables = "x", numderiv = "richardson"))
)

sums <- clm(y ~ arm * site * x, data = d, control = tight, contrasts = list(arm = "contr.sum", site = "contr.sum"))
columns <- model.matrix(sums)$X
ratios <- sapply(1:7, function(term) {
  kept <- columns[, !attr(columns, "assign") %in% c(0, term)]
  2 * (sums$logLik - clm(d$y ~ kept, control = tight)$logLik)
})
tests <- list(wald_2 = car::Anova(sums, type = 2)$Chisq,
              wald_3 = sapply(split(4 + seq_along(sums$beta) - 1, attr(model.matrix(sums)$X, "assign")[-1]), function(at) {
                drop(coef(sums)[at] %*% solve(vcov(sums)[at, at], coef(sums)[at]))
              }),
              ratio_3 = ratios)

curved <- orm(y ~ rcs(x, 4) * site + rcs(dose, 5), data = d, eps = 1e-10)
table <- anova(curved)
continuous <- orm(value ~ arm, data = d, eps = 1e-10)
splines <- list(params = coef(curved), se = sqrt(diag(vcov(curved, intercepts = "all"))), r2 = curved$stats[["R2"]],
                variables = table[c(1, 4, 6), 1], nonlinear = table[c(3, 7), 1], overall = table[nrow(table), 1],
                median = Quantile(continuous)(0.5, predict(continuous, data.frame(arm = c("a", "b", "c")))),
                decile = Quantile(continuous)(0.9, predict(continuous, data.frame(arm = c("a", "b", "c")))))
for (rows in c(30, 99, 400)) for (count in 3:7) for (name in c("x", "dose")) {
  splines[[paste(name, rows, count)]] <- Hmisc::rcspline.eval(d[[name]][1:rows], nk = count, knots.only = TRUE)
}
answers <- list(fixed = of_emmeans(fixed), mixed = of_emmeans(mixed), effects = effects, tests = tests, splines = splines)
jsonlite::write_json(rapply(answers, function(v) unname(c(v)), how = "replace"), "reports.json", digits = 10)
