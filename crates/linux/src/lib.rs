//! TCP repair, routes, neighbours and conntrack for sidelane.
