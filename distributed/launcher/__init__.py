"""Starts the ranks of a job, or joins the job that another launcher started."""
