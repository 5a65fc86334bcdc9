# Time one R peer on one workload, and print the result as JSON. run.py calls this.
arguments <- as.list(commandArgs(trailingOnly = TRUE))
names(arguments) <- c("peer", "folder", "runs", "seconds", "formula", "family", "link", "nonparallel")

files <- list.files(arguments$folder, "\\.f64$", full.names = TRUE)
columns <- lapply(files, function(path) readBin(path, "double", file.size(path) / 8))
names(columns) <- sub("\\.f64$", "", basename(files))
d <- as.data.frame(columns[names(columns) != "candidates"])
predictors <- grep("^x", names(d), value = TRUE)
for (group in intersect(c("f", "g", "h"), names(d))) d[[group]] <- factor(d[[group]])
codes <- d$y
d$y <- factor(codes, ordered = TRUE)
bs <- splines::bs
model <- as.formula(arguments$formula)

vglm_family <- function() {
  link <- paste0(sub("^loglog", "cloglog", arguments$link), "link")
  switch(arguments$family,
    # VGAM's cloglog of P(Y > j) is the loglog of P(Y <= j).
    cumulative = VGAM::cumulative(link = link, parallel = TRUE, reverse = arguments$link == "loglog"),
    continuation = VGAM::sratio(link = link, parallel = TRUE),
    adjacent = VGAM::acat(parallel = TRUE),
    multinomial = VGAM::multinomial()
  )
}

# Each peer prepares its input, and returns the call to time: a fit with its standard errors.
peers <- list(
  clm = function() function() {
    fit <- if (arguments$nonparallel == "True") {
      ordinal::clm(y ~ 1, nominal = reformulate(predictors), data = d)
    } else {
      ordinal::clm(model, data = d)
    }
    stopifnot(is.finite(diag(vcov(fit))))
    fit$logLik
  },
  clm_loop = function() function() {
    draws <- replicate(1000, coef(ordinal::clm(model, data = d[sample(nrow(d), replace = TRUE), ])))
    mean(apply(draws, 1, sd))
  },
  clm_screen = function() function() {
    z <- apply(matrix(columns$candidates, nrow(d)), 2, function(candidate) {
      fit <- ordinal::clm(update(model, . ~ . + candidate), data = cbind(d, candidate))
      coef(fit)[["candidate"]] / sqrt(vcov(fit)["candidate", "candidate"])
    })
    mean(abs(z))
  },
  clm_predict = function() {
    fit <- ordinal::clm(model, data = d)
    new <- d[if (nrow(d) > 1000) TRUE else 1, names(d) != "y"]
    function() mean(predict(fit, new)$fit[, 1])
  },
  orm_formula = function() function() {
    fit <- rms::orm.fit(model.matrix(model, d)[, -1], codes, compstats = FALSE)
    rms::infoMxop(fit$info.matrix, i = "x")
    -tail(fit$deviance, 1) / 2
  },
  marginaleffects = function() {
    fit <- ordinal::clm(model, data = d)
    function() mean(abs(marginaleffects::avg_slopes(fit, newdata = d)$statistic))
  },
  avg_comparisons = function() {
    fit <- ordinal::clm(model, data = d)
    function() mean(abs(marginaleffects::avg_comparisons(fit, variables = list(f = "pairwise"), newdata = d)$statistic))
  },
  clmm = function() function() ordinal::clmm(model, data = d)$logLik,
  orm = function() {
    x <- as.matrix(d[predictors])
    function() {
      fit <- rms::orm.fit(x, codes, compstats = FALSE)
      rms::infoMxop(fit$info.matrix, i = "x")
      -tail(fit$deviance, 1) / 2
    }
  },
  orm_censored = function() {
    x <- as.matrix(d[predictors])
    function() {
      fit <- suppressMessages(rms::orm.fit(x, rms::Ocens(d$lo, d$hi), compstats = FALSE))
      rms::infoMxop(fit$info.matrix, i = "x")
      -tail(fit$deviance, 1) / 2
    }
  },
  svyolr = function() function() {
    design <- survey::svydesign(~id, strata = ~stratum, weights = ~w, data = d)
    sum(sqrt(diag(vcov(survey::svyolr(model, design))))[predictors])
  },
  vglm = function() {
    suppressPackageStartupMessages(library(VGAM))
    if (arguments$family == "multinomial") d$y <- factor(codes)
    function() {
      fit <- vglm(model, vglm_family(), data = d)
      vcov(fit)
      logLik(fit)
    }
  },
  fixest = function() {
    d$y <- as.integer(codes > median(codes))
    absorbed <- as.formula(paste(arguments$formula, "| g + h"))
    function() {
      fit <- fixest::feglm(absorbed, d, binomial, vcov = "iid", nthreads = parallel::detectCores(), notes = FALSE)
      stopifnot(is.finite(fixest::se(fit)))
      as.numeric(logLik(fit))
    }
  },
  glmnet = function() {
    # A continuation ratio is a logistic regression of each row at each stage that it reaches.
    stages <- pmin(codes, max(codes) - 1)
    rows <- rep(seq_along(codes), stages)
    stage <- sequence(stages)
    x <- cbind(model.matrix(~ factor(stage))[, -1], as.matrix(d[predictors])[rows, ])
    penalised <- rep(0:1, c(max(stage) - 1, length(predictors)))
    function() {
      fit <- glmnet::glmnet(x, codes[rows] > stage, "binomial", penalty.factor = penalised, lambda.min.ratio = 0.01)
      tail(fit$df, 1)
    }
  },
  glmmTMB = function() {
    d$y <- as.integer(codes > median(codes))
    control <- glmmTMB::glmmTMBControl(parallel = parallel::detectCores())
    function() as.numeric(logLik(glmmTMB::glmmTMB(model, d, binomial, control = control)))
  }
)

package <- c(clm = "ordinal", clm_loop = "ordinal", clm_screen = "ordinal", clm_predict = "ordinal",
             orm_formula = "rms", marginaleffects = "marginaleffects", clmm = "ordinal", orm = "rms",
             orm_censored = "rms", svyolr = "survey", vglm = "VGAM", glmmTMB = "glmmTMB",
             fixest = "fixest", glmnet = "glmnet", avg_comparisons = "marginaleffects")[[arguments$peer]]
if (!suppressMessages(requireNamespace(package, quietly = TRUE))) stop("No module named ", package)
call <- peers[[arguments$peer]]()
times <- c()
while (length(times) < as.numeric(arguments$runs) || (sum(times[-1]) < as.numeric(arguments$seconds) && length(times) < 200)) {
  start <- Sys.time()
  answer <- call()
  times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
  if (times[1] > 30) break
}
peak <- if (file.exists("/proc/self/status")) grep("VmHWM", readLines("/proc/self/status"), value = TRUE) else "0"
cat(sprintf('{"times": [%s], "answer": %.8f, "megabytes": %f}\n', toString(times), answer, as.numeric(gsub("\\D", "", peak)) / 1024))
