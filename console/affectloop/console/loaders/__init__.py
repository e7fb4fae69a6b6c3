"""Loading the inputs of workflows: settings, recordings, stored sessions, cohorts and initial models."""
