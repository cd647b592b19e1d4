"""What every stage shares: settings, manifests, safe writes, progress, figures and errors."""
