# Writes coming-from.json: a simulated table, and what each call of docs/coming-from.md gives on it, in R's own signs.
# Run it from this folder, then coming_from.py: Rscript coming_from.R
suppressPackageStartupMessages({library(VGAM); library(ordinal); library(splines); library(rms)})
set.seed(1)
n <- 160
table <- data.frame(x = round(rnorm(n), 6), z = round(rexp(n)), arm = sample(c("control", "Drug", "placebo"), n, TRUE),
                    g = rep(1:20, each = 8), o = round(rnorm(n) / 2, 2), w = sample(3, n, TRUE))
table$lab <- round(with(table, x + 0.3 * z + (arm == "Drug") * (1 + x / 2) + o + rnorm(20)[g] + rlogis(n)), 2)
table$y <- as.integer(cut(table$lab, quantile(table$lab, 0:4 / 4), include.lowest = TRUE))
table$holed <- replace(table$x, c(3, 50), NA)
# R sorts levels by the locale, which mostly puts "control" before "Drug". That order is spelt out here.
d <- transform(table, y = ordered(y), g = factor(g), arm = factor(arm, c("control", "Drug", "placebo")))

exact <- clm.control(gradTol = 1e-10, convergence = "silent")
of <- function(fit) list(coef = I(unname(coef(fit))), loglik = as.numeric(logLik(fit)))
by_clm <- function(...) of(eval(bquote(clm(..(as.list(substitute(list(...)))[-1]), data = d, control = exact), splice = TRUE)))
by_vglm <- function(formula, family) of(vglm(formula, family, data = d, epsilon = 1e-12, criterion = "coefficients", maxit = 200))
by_orm <- function(family) of(eval(bquote(orm(lab ~ x + z, data = d, family = .(family), eps = 1e-10, gradtol = 1e-8))))
polr_fit <- MASS::polr(y ~ x + z, d, control = list(reltol = 1e-15))
structured <- clm(y ~ x, scale = ~ z, threshold = "equidistant", data = d, control = exact)

fits <- list(
  clm = by_clm(y ~ x + z),
  polr = list(coef = c(polr_fit$zeta, coef(polr_fit), use.names = FALSE), loglik = as.numeric(logLik(polr_fit))),
  nominal = by_clm(y ~ x, nominal = ~ z),
  structured = list(coef = c(structured$Theta, structured$beta, structured$zeta, use.names = FALSE), loglik = structured$logLik),
  scale_and_offset = by_clm(y ~ x + offset(o), scale = ~ z),
  lrm = of(lrm(y ~ x + z, data = d, eps = 1e-10, gradtol = 1e-8)),
  orm = by_orm("logistic"), orm_probit = by_orm("probit"), orm_loglog = by_orm("loglog"), orm_cloglog = by_orm("cloglog"),
  vglm_nonparallel = by_vglm(y ~ x, cumulative(parallel = FALSE)),
  vglm_cumulative = by_vglm(y ~ x + offset(o), cumulative(parallel = TRUE)),
  vglm_sratio = by_vglm(y ~ x + offset(o), sratio(parallel = TRUE)),
  vglm_acat = by_vglm(y ~ x + offset(o), acat(parallel = TRUE)),
  vglm_multinomial = by_vglm(factor(y, ordered = FALSE) ~ x, multinomial(refLevel = 1)),
  options = by_clm(y ~ holed + offset(o), weights = w, na.action = na.omit),
  terms = by_clm(y ~ x + I(x^2) + factor(w)),
  locale = by_clm(y ~ arm),
  ordered = by_clm(y ~ ordered(w)),
  bs = by_clm(y ~ bs(x, df = 5)),
  ns = by_clm(y ~ ns(x, 3)),
  ns_with_ties = by_clm(y ~ ns(o, 3)),
  rcs = by_clm(y ~ rcs(x, c(-1.5, -0.4, 0.4, 1.5)))
)

plain <- clm(y ~ x + z, data = d, control = exact)
crossed <- clm(y ~ x * arm + z, data = d, control = exact)
weighted <- clm(y ~ x + z, data = d, weights = w, control = exact)
mixed <- function(nodes) {
  fit <- clmm(y ~ x + (1 | g), data = d, nAGQ = nodes, control = clmm.control(gradTol = 1e-7))
  c(of(fit), variance = VarCorr(fit)$g[1, 1], modes = list(ranef(fit)$g[, 1]))
}
with_rows <- lrm(y ~ x + z, data = d, x = TRUE, y = TRUE, eps = 1e-10, gradtol = 1e-8)
slopes <- function(...) marginaleffects::avg_slopes(weighted, variables = "x", newdata = d, ...)$estimate
dropped <- drop1(crossed, test = "Chisq")
tools <- list(
  vcov = unname(vcov(plain)), confint = unname(confint(profile(plain, step.size = 0.05))),
  laplace = mixed(1), quadrature = mixed(10),
  anova = anova(plain, crossed)$LR.stat[2],
  drop1 = as.list(setNames(dropped$LRT, rownames(dropped))[-1]),
  type_2 = as.list(with(car::Anova(MASS::polr(y ~ x * arm + z, d, control = list(reltol = 1e-15))),
                        setNames(`LR Chisq`, c("x", "arm", "z", "x:arm")))),
  nominal_test = nominal_test(clm(y ~ x + z, data = d))$LRT[-1],
  robcov = unname(sqrt(diag(vcov(robcov(with_rows, d$g))))),
  bootcov = unname(sqrt(diag(vcov(bootcov(with_rows, B = 4000))))),
  avg_slopes = slopes(), avg_slopes_weighted = slopes(wts = "w")
)
jsonlite::write_json(list(table = as.list(table), fits = fits, tools = tools), "coming-from.json",
                     auto_unbox = TRUE, digits = I(10), na = "null")
