"""What a server tells its operator: metrics, a feed for dashboards, the request log and a line of statistics."""
