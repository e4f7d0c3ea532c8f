# pkgbuild runs this before it copies the package out of the repository, away from the Python source.
source("R/source.R")
dir.create(dirname(BUNDLE_PATH), showWarnings = FALSE)
saveRDS(bundled_source, BUNDLE_PATH)
