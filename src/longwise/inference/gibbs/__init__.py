"""The Gibbs samplers of Zhu & Weiss (2013) and of Cowles (2005). They share no density code with HMC.

Names such as "step 3" refer to Zhu & Weiss's Web Appendix C. An extra step is one that neither paper has.
"""
