//! A host with or without a port.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

const PORT: u16 = 7470;

pub fn resolve(text: &str) -> Result<SocketAddr, String> {
    if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Ok((address, PORT).into());
    }
    let found = if text.contains(':') { text.to_socket_addrs() } else { (text, PORT).to_socket_addrs() };
    let mut found = found.map_err(|error| format!("cannot resolve {text}: {error}"))?;
    found.next().ok_or_else(|| format!("{text} has no address"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_may_be_left_out() {
        let resolved = ["192.0.2.7", "192.0.2.7:9", "fd00::1", "[fd00::1]", "[fd00::1]:9"].map(resolve);
        let expected = ["192.0.2.7:7470", "192.0.2.7:9", "[fd00::1]:7470", "[fd00::1]:7470", "[fd00::1]:9"];
        assert_eq!(resolved.map(|address| address.unwrap().to_string()), expected);
        assert!(resolve("192.0.2.7:port").is_err());
    }
}
