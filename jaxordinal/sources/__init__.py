"""Where rows come from, and how they are packed into batches for a device."""
