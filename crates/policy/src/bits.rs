//! Bytes of which only some bits are known.

use crate::truth::Truth;

/// All of nftables' registers together.
const MOST: usize = 64;

/// Each byte is held as the least and the most that it can be, so the bits in which the two differ are unknown.
#[derive(Clone, Copy)]
pub struct Bits {
    least: [u8; MOST],
    most: [u8; MOST],
    len: usize,
}

impl Bits {
    pub fn unknown(len: usize) -> Self {
        Self { least: [0; MOST], most: [0xff; MOST], len: len.min(MOST) }
    }

    pub fn known(bytes: &[u8]) -> Self {
        Self::unknown(bytes.len()).with(0, bytes)
    }

    /// The same, with `bytes` known at `offset`.
    pub fn with(self, offset: usize, bytes: &[u8]) -> Self {
        self.between(offset, bytes, bytes)
    }

    /// The same, with the bits in which `least` and `most` agree known at `offset`.
    pub fn between(mut self, offset: usize, least: &[u8], most: &[u8]) -> Self {
        for (index, (least, most)) in (offset.min(MOST)..MOST).zip(least.iter().zip(most)) {
            (self.least[index], self.most[index]) = (*least, *most);
        }
        self
    }

    /// What lies beyond the end is unknown.
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        let (start, (least, most)) = (offset.min(self.len), self.bounds());
        Self::unknown(len).between(0, &least[start..], &most[start..])
    }

    /// These and then `next`, padded with zeros to a whole register.
    pub fn join(self, next: &Self) -> Self {
        let (least, most) = next.bounds();
        let joined = self.between(self.len, least, most).with(self.len + next.len, &[0; 3]);
        Self { len: (self.len + next.len).next_multiple_of(4).min(MOST), ..joined }
    }

    /// `(self & mask) ^ xor`.
    pub fn masked(mut self, mask: &[u8], xor: &[u8]) -> Self {
        for (index, (mask, xor)) in (0..self.len).zip(mask.iter().zip(xor)) {
            let unknown = (self.least[index] ^ self.most[index]) & mask;
            let value = (self.least[index] & mask) ^ xor;
            (self.least[index], self.most[index]) = (value & !unknown, value | unknown);
        }
        self
    }

    /// With each `size` bytes turned from the host's byte order to the network's, or back.
    pub fn reordered(mut self, size: usize) -> Self {
        if cfg!(target_endian = "little") {
            for bytes in [&mut self.least, &mut self.most] {
                bytes[..self.len].chunks_exact_mut(size.max(1)).for_each(<[u8]>::reverse);
            }
        }
        self
    }

    /// The bytes, if every bit is known.
    pub fn certain(&self) -> Option<&[u8]> {
        let (least, most) = self.bounds();
        (least == most).then_some(least)
    }

    pub fn equals(&self, other: &Self) -> Truth {
        let differs =
            |index: usize| (self.least[index] & !other.most[index]) | (other.least[index] & !self.most[index]);
        match (self.certain(), other.certain()) {
            _ if self.len != other.len => Truth::Maybe,
            (Some(ours), Some(theirs)) => (ours == theirs).into(),
            _ if (0..self.len).any(|index| differs(index) != 0) => Truth::No,
            _ => Truth::Maybe,
        }
    }

    /// Whether they are from `low` to `high`, as big-endian numbers.
    pub fn is_within(&self, low: &[u8], high: &[u8]) -> Truth {
        match self.bounds() {
            _ if [low.len(), high.len()] != [self.len; 2] => Truth::Maybe,
            (least, most) if most < low || least > high => Truth::No,
            (least, most) if low <= least && most <= high => Truth::Yes,
            _ => Truth::Maybe,
        }
    }

    fn bounds(&self) -> (&[u8], &[u8]) {
        (&self.least[..self.len], &self.most[..self.len])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_told_of_a_partly_known_byte_holds_for_every_byte_that_it_can_be() {
        let samples = [0x00, 0x01, 0x0f, 0x12, 0x80, 0xf0, 0xff];
        for (least, unknown) in samples.into_iter().flat_map(|least| samples.map(|unknown| (least & !unknown, unknown)))
        {
            for [mask, xor, bound] in (0..343).map(|index| [index % 7, index / 7 % 7, index / 49].map(|at| samples[at]))
            {
                let bits = Bits::unknown(1).between(0, &[least], &[least | unknown]).masked(&[mask], &[xor]);
                let truth = |holds: &dyn Fn(u8) -> bool| {
                    let all = || (0..=255).filter(|byte| byte & !unknown == least).map(|byte| (byte & mask) ^ xor);
                    if all().all(holds) { Truth::Yes } else { Truth::Maybe & all().any(holds).into() }
                };
                assert_eq!(bits.equals(&Bits::known(&[bound])), truth(&|byte| byte == bound));
                assert_eq!(bits.is_within(&[bound], &[0xff]), truth(&|byte| byte >= bound));
            }
        }
    }

    #[test]
    fn no_offset_or_length_is_out_of_bounds() {
        let long = Bits::known(&[1; 100]);
        assert_eq!(long.join(&long).reordered(0).certain(), Some(&[1; MOST][..]));
        assert_eq!(long.with(usize::MAX, &[2]).slice(usize::MAX, usize::MAX).certain(), None);
        assert_eq!(
            Bits::known(&[]).join(&Bits::known(&[6])).join(&long).slice(0, 5).certain(),
            Some(&[6, 0, 0, 0, 1][..])
        );
    }
}
