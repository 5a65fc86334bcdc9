# Writes answers.json and inference.json from R's ordinal, VGAM and marginaleffects, in jaxordinal's signs and parameter order.
# Run it from this folder: Rscript generate.R
suppressPackageStartupMessages({library(VGAM); library(ordinal)})

read <- function(name) read.csv(file.path("../../jaxordinal/datasets", paste0(name, ".csv")))
wine <- transform(read("wine"), rating = ordered(rating), judge = factor(judge), bottle = factor(bottle))
grades <- c("Low", "Medium", "High")
housing <- transform(read("housing"), sat = ordered(sat, grades), infl = factor(infl, grades),
                     cont = factor(cont, c("Low", "High")))

answers <- list()
answer <- function(name, data, formula, options, tolerance, ...) {
  answers[[name]] <<- list(data = data, formula = formula, options = options, tolerance = tolerance,
                           expect = lapply(list(...), function(value) I(unname(value))))
}
errors <- function(fit) sqrt(diag(vcov(fit)))
exact <- clm.control(gradTol = 1e-10, convergence = "silent")

plain <- "rating ~ temp + contact"
for (link in c("logit", "probit", "cloglog", "loglog")) {
  fit <- clm(rating ~ temp + contact, data = wine, link = link, control = exact)
  answer(paste("cumulative", link), "wine", plain, list(link = link), 1e-6,
         loglik = fit$logLik, params = coef(fit), se = errors(fit))
}
fit <- clm(rating ~ temp + contact, scale = ~ temp, data = wine, control = exact)
answer("scale", "wine", plain, list(scale = "temp"), 1e-6, loglik = fit$logLik, params = coef(fit), se = errors(fit))
for (structure in c("equidistant", "symmetric")) {
  fit <- clm(rating ~ temp + contact, data = wine, threshold = structure, control = exact)
  answer(structure, "wine", plain, list(thresholds = structure), 1e-6, loglik = fit$logLik, params = c(fit$Theta, fit$beta))
}
fit <- clm(rating ~ temp, nominal = ~ contact, data = wine, control = exact)
order <- c(1:4, 9, 5:8)
answer("partial", "wine", plain, list(nonparallel = "contact"), 1e-6,
       loglik = fit$logLik, params = coef(fit)[order] * rep(c(1, -1), c(5, 4)), se = errors(fit)[order])

# VGAM adds its slopes where jaxordinal subtracts them. Its errors use the expected information, so none is kept.
by_vgam <- function(name, options, family, sign = 1, data = housing) {
  fit <- vglm(sat ~ infl + cont, family, data = data, weights = freq, epsilon = 1e-12, criterion = "coefficients", maxit = 200)
  observed <- fitted(fit)[cbind(seq_len(nrow(data)), as.integer(data$sat))]
  answer(name, "housing", "sat ~ infl + cont", c(options, weights = "freq"), 1e-6,
         loglik = sum(data$freq * log(observed)), params = sign * coef(fit) * ifelse(seq_along(coef(fit)) > 2, -1, 1))
}
by_vgam("cumulative cauchit", list(link = "cauchit"), cumulative("cauchitlink", parallel = TRUE))
for (link in c("logit", "probit", "cloglog", "cauchit")) {
  by_vgam(paste("continuation", link), list(family = "continuation", link = link),
          do.call(sratio, list(paste0(link, "link"), parallel = TRUE)))
}
by_vgam("continuation loglog", list(family = "continuation", link = "loglog"), cratio("clogloglink", parallel = TRUE), -1)
by_vgam("continuation nonparallel", list(family = "continuation", nonparallel = TRUE), sratio())
by_vgam("adjacent", list(family = "adjacent"), acat(reverse = TRUE, parallel = TRUE))
by_vgam("multinomial", list(family = "multinomial"), multinomial(refLevel = 1), -1,
        transform(housing, sat = factor(sat, ordered = FALSE)))

by_clmm <- function(name, formula, nodes) {
  fit <- clmm(as.formula(formula), data = wine, nAGQ = nodes, control = clmm.control(gradTol = 1e-7))
  answer(name, "wine", formula, list(quadrature = nodes), 1e-3, loglik = fit$logLik, params = coef(fit),
         se = errors(fit)[seq_along(coef(fit))], judge_variance = VarCorr(fit)$judge[1, 1])
}
by_clmm("laplace", "rating ~ temp + contact + (1 | judge)", 1)
by_clmm("quadrature", "rating ~ temp + contact + (1 | judge)", 10)
by_clmm("crossed", "rating ~ temp + (1 | judge) + (1 | bottle)", 1)

# Inference. marginaleffects differentiates numerically, which limits how closely its figures can be matched.
fit <- clm(rating ~ temp + contact, data = wine, control = exact)
mixed <- clmm2(rating ~ temp + contact, random = judge, data = wine, Hess = TRUE)
numeric_wine <- transform(wine, hour = as.integer(judge))
curved <- clm(rating ~ temp * hour + I(hour^2), data = numeric_wine, control = exact)
effects <- function(table) as.data.frame(table)[c("term", "group", "estimate", "std.error")]
jsonlite::write_json(list(
  profile = unname(confint(profile(fit, step.size = 0.05))),
  deviation_profile = I(c(confint(profile(mixed, range = c(0.3, 3), nSteps = 80, trace = 0)))),
  term_ratios = I(drop1(fit, test = "Chisq")$LRT[-1]),
  contact_nonparallel = as.list(anova(fit, clm(rating ~ temp, nominal = ~ contact, data = wine))[2, c("LR.stat", "Pr(>Chisq)")]),
  effects = effects(marginaleffects::avg_slopes(curved)),
  effects_by_temp = effects(marginaleffects::avg_slopes(curved, variables = "hour", by = "temp"))
), "inference.json", auto_unbox = TRUE, digits = I(10), pretty = TRUE)

jsonlite::write_json(answers, "answers.json", auto_unbox = TRUE, digits = I(12), pretty = TRUE)
