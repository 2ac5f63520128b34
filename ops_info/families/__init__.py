"""Op-info classes, grouped by op family. Importing a family registers its ops."""
