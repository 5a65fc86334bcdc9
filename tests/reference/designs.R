# Write designs.json and its tables: surveys, and continuous and censored responses. Run it in this folder.
#
# api.csv is a sample of the California Academic Performance Index (California Department of Education, 1999 and
# 2000), and nhanes.csv.gz is from the National Health and Nutrition Examination Survey (US National Center for
# Health Statistics, 2009 to 2010). Both are as Thomas Lumley's package `survey` gives them. The rest is simulated.
suppressPackageStartupMessages({
  library(survey)
  library(rms)
})
data(api)
data(nhanes)
set.seed(1)

graded <- function(d, sample) {
  data.frame(sample, grade = findInterval(d$api00, c(550, 650, 750)), meals = d$meals / 100, ell = d$ell / 100,
             stype = d$stype, dnum = d$dnum, pw = d$pw, fpc = d$fpc, award = d$awards == "Yes")
}
stratified <- graded(apistrat, "stratified")
clustered <- graded(apiclus1, "clustered")
people <- with(nhanes, data.frame(age = as.integer(agecat), race, female = RIAGENDR - 1, cholesterol = HI_CHOL,
                                  stratum = SDMVSTRA, unit = SDMVPSU, weight = WTMEC2YR))
write.csv(rbind(stratified, clustered), "api.csv", row.names = FALSE, quote = FALSE)
write.csv(people, gzfile("nhanes.csv.gz"), row.names = FALSE, quote = FALSE, na = "")

# svyolr lists the slopes first. Its Hessian is a difference quotient, so the step is made small.
survey_fit <- function(formula, design) {
  size <- ncol(model.matrix(formula, design$variables)) + 2
  fit <- svyolr(formula, design, control = list(reltol = 1e-15, maxit = 5000, ndeps = rep(1e-5, size)))
  order <- c(length(coef(fit)) - 2:0, seq_len(length(coef(fit)) - 3))
  covariance <- vcov(fit)
  if (inherits(design, "svyrep.design")) {
    # It stops each replicate's fit early, whatever the control. So they are run to the end, and must be near its own.
    covariance <- vcov(withReplicates(design, function(replicate, data) {
      environment(formula) <- environment()
      coef(ordinal::clm(formula, data = data, weights = replicate))[order(order)]
    }))
    stopifnot(all.equal(unname(diag(covariance)), unname(diag(vcov(fit))), tolerance = 2e-3))
  }
  list(params = unname(coef(fit)[order]), se = unname(sqrt(diag(covariance))[order]), df = degf(design))
}
schools <- factor(grade) ~ meals + ell
ages <- factor(age) ~ factor(race) + female
by_type <- svydesign(~1, strata = ~stype, weights = ~pw, fpc = ~fpc, data = stratified)
by_district <- svydesign(~dnum, weights = ~pw, data = clustered)
# With replicates, svyolr cannot start from weights in the thousands. Their scale changes nothing.
examined <- svydesign(~unit, strata = ~stratum, weights = people$weight / mean(people$weight), nest = TRUE, data = people)
surveys <- list(
  weights = survey_fit(schools, svydesign(~1, weights = ~pw, data = stratified)),
  strata = survey_fit(schools, svydesign(~1, strata = ~stype, weights = ~pw, data = stratified)),
  strata_fpc = survey_fit(schools, by_type),
  strata_subset = survey_fit(schools, subset(by_type, award)),
  units = survey_fit(schools, by_district),
  units_fpc = survey_fit(schools, svydesign(~dnum, weights = ~pw, fpc = ~fpc, data = clustered)),
  jk1 = survey_fit(schools, as.svrepdesign(by_district, "JK1")),
  nhanes = survey_fit(ages, examined),
  nhanes_subset = survey_fit(factor(age) ~ female, subset(examined, race == 4 & !is.na(cholesterol))),
  nhanes_missing = survey_fit(factor(age) ~ female + cholesterol, subset(examined, !is.na(cholesterol))),
  nhanes_jkn = survey_fit(ages, as.svrepdesign(examined, "JKn"))
)

n <- 700
d <- data.frame(x = round(rnorm(n), 3), arm = rbinom(n, 1, 0.5), id = sample(60, n, TRUE))
d$y <- round(exp((d$x + 0.5 * d$arm + rnorm(60)[d$id] + rlogis(n)) / 3), 4)
end <- round(runif(n, 0.5, 4), 4)
d$lo <- pmin(d$y, end)
d$hi <- ifelse(d$y <= end, d$y, Inf)
d <- d[d$lo >= min(d$y[d$y <= end]), ]
write.csv(d, "continuous.csv", row.names = FALSE, quote = FALSE)

# orm models P(Y >= y), so its intercepts are the thresholds with their signs changed.
described <- function(fit) {
  signs <- rep(c(-1, 1), c(num.intercepts(fit), 2))
  se <- sqrt(Matrix::diag(vcov(fit, intercepts = "all")))
  list(loglik = -tail(unname(fit$deviance), 1) / 2, params = unname(signs * coef(fit)), se = unname(se))
}
fit <- orm(y ~ x + arm, d, x = TRUE, y = TRUE, eps = 1e-10)
rows <- cbind(x = c(-1, 0.5), arm = c(0, 1))
values <- c(0.5, 1, 2.5)
lp <- drop(coef(fit)[fit$interceptRef] + rows %*% tail(coef(fit), 2))
means <- Mean(fit)(lp, X = rows, conf.int = 0.95)
exceedance <- lapply(1:2, function(at) ExProb(fit)(lp[at], X = rows[at, , drop = FALSE], conf.int = 0.95))
first <- findInterval(values, exceedance[[1]]$y, left.open = TRUE) + 1
limits <- function(end) t(sapply(exceedance, function(found) c(attr(found, "limits")[[end]])[first]))
continuous <- list(
  plain = described(fit),
  robcov = described(robcov(fit, d$id)),
  robcov_rows = described(robcov(fit)),
  mean = list(estimate = unname(c(means)), margin = unname(attr(means, "limits")$upper - c(means))),
  exceedance = list(y = values, estimate = unname(ExProb(fit)(lp, y = values)$prob), lower = limits("lower"),
                    upper = limits("upper")),
  censored = described(orm(Ocens(lo, hi) ~ x + arm, d, eps = 1e-10)),
  censored_loglog = described(orm(Ocens(lo, hi) ~ x + arm, d, family = "loglog", eps = 1e-10))
)
versions <- sapply(c("survey", "rms"), function(name) as.character(packageVersion(name)), simplify = FALSE)
jsonlite::write_json(list(versions = versions, surveys = surveys, continuous = continuous), "designs.json",
                     auto_unbox = TRUE, digits = I(9))
