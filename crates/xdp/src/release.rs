//! The kernel's release.

/// A major and a minor number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32);

impl Release {
    /// Reads the start of what `uname -r` prints.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(|sign: char| !sign.is_ascii_digit()).map_while(|number| number.parse().ok());
        Some(Self(numbers.next()?, numbers.next()?))
    }
}

#[cfg(test)]
mod tests {
    use super::Release;

    #[test]
    fn releases_compare_by_number() {
        let releases = ["5.15.0-91-generic", "6.5-rc7", "6.6.0", "6.12.3+deb13", "10.0"];
        let are_older = releases.map(|text| Release::parse(text).unwrap() < Release(6, 6));
        assert_eq!((are_older, Release::parse("odd")), ([true, true, false, false, false], None));
    }
}
