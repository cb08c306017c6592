# One bayesm chain on its camera data, for choice_speed.py: Rscript camera_bayesm.R SEED OUTPUT.csv
# Writes the kept draws of the population means, and prints the seconds taken and the peak memory in GB.
arguments <- commandArgs(trailingOnly = TRUE)
set.seed(as.integer(arguments[1]))
data(camera, package = "bayesm")
iterations <- 40000
seconds <- system.time(capture.output(
  fit <- bayesm::rhierMnlRwMixture(
    Data = list(lgtdata = camera, p = 5),
    Prior = list(ncomp = 1),
    Mcmc = list(R = iterations, keep = 10, nprint = 0)
  )
))[["elapsed"]]
means <- t(sapply(fit$nmix$compdraw, function(draw) draw[[1]]$mu))
write.csv(means[-seq_len(nrow(means) / 5), ], arguments[2], row.names = FALSE)
peak <- grep("VmHWM", readLines("/proc/self/status"), value = TRUE)
cat(seconds, as.numeric(gsub("[^0-9]", "", peak)) * 1024 / 1e9, "\n")
