"""What users look at and work with: views, comparisons, widgets and published pages."""
