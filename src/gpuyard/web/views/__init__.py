"""The data of the dashboard's views: workloads, shares, services, and what needs attention."""
