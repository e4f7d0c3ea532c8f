"""Simulation studies: power, simulation-based calibration, and Web Appendix A of Zhu & Weiss (2013)."""
