# Fits one grf forest with its defaults, and writes its predictions and timings.
# Arguments: kind, training CSV, test CSV, output CSV, trees, threads, and any word to time intervals too.
suppressMessages(library(grf))
arguments <- commandArgs(TRUE)
kind <- arguments[1]
train <- read.csv(arguments[2])
features <- grep("^x", names(train), value = TRUE)
x <- as.matrix(train[features])
new <- as.matrix(read.csv(arguments[3])[features])
trees <- as.integer(arguments[5])
threads <- as.integer(arguments[6])
grow <- function(forest, ...) forest(x, ..., num.trees = trees, num.threads = threads, seed = 1)
# A run on few trees is scaled up to 2,000, so its nuisance forests must keep the usual quarter of the trees.
nuisance <- function(values)
  regression_forest(x, values, num.trees = trees / 4, ci.group.size = 1, num.threads = threads)$predictions |>
    as.vector() |> (\(fitted) replace(fitted, is.na(fitted), mean(values)))()
seconds <- function(work) system.time(work)[["elapsed"]]

fit_seconds <- seconds(forest <- switch(kind,
  causal = if (trees >= 200) grow(causal_forest, train$y, train$w) else
    grow(causal_forest, train$y, train$w, Y.hat = nuisance(train$y), W.hat = nuisance(train$w)),
  arms = grow(multi_arm_causal_forest, train$y, factor(train$w)),
  instrumental = grow(instrumental_forest, train$y, train$w, train$z),
  quantile = grow(quantile_forest, train$y),
  regression = grow(regression_forest, train$y),
  local_linear = grow(ll_regression_forest, train$y)
))
if (kind == "quantile") {
  predict_seconds <- seconds(answer <- predict(forest, new, num.threads = threads))
  variance <- NA
} else {
  predict_seconds <- seconds(answer <- predict(forest, new, estimate.variance = TRUE, num.threads = threads))
  variance <- as.vector(answer$variance.estimates)
}
# The fit holds out-of-bag estimates, but their intervals take a second pass.
interval_seconds <- if (is.na(arguments[7])) NA else
  seconds(predict(forest, estimate.variance = TRUE, num.threads = threads))
write.csv(data.frame(estimate = as.vector(answer$predictions), std_error = sqrt(variance),
                     fit_seconds, predict_seconds, interval_seconds), arguments[4], row.names = FALSE)
