//! The Internet checksum (RFC 1071).
//!
//! A sum is a `u64` that counts modulo 65,535, so header fields of 16 or 32 bits are added to it as they are.

/// From this length on, wide vectors repay the call that they need.
#[cfg(target_arch = "x86_64")]
const VECTOR_LEN: usize = 128;

/// The share of a payload in its packet's checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sum(pub(crate) u16);

impl Sum {
    /// That of `payload`.
    #[inline]
    pub fn of(payload: &[u8]) -> Self {
        Self(sum(payload) as u16)
    }

    /// That of `payload`, which is also copied to `target`.
    #[inline(always)]
    pub fn copying(payload: &[u8], target: &mut [u8]) -> Self {
        Self(copy_and_sum(payload, target) as u16)
    }

    /// That of the payload in which `old`, at `offset`, has become `new` (RFC 1624).
    #[inline]
    pub fn replacing(self, offset: usize, old: &[u8], new: &[u8]) -> Self {
        // Bytes at an odd offset have the halves of their words swapped.
        Self(fold(u64::from(self.0) + ((u64::from(!Self::of(old).0) + sum(new)) << (offset % 2 * 8))))
    }
}

/// The sum of `bytes` as big-endian words.
#[inline(always)]
pub(crate) fn sum(bytes: &[u8]) -> u64 {
    fold(swapped_sum(bytes)).swap_bytes().into()
}

/// Copies `bytes` to `target`, which is as long, and gives their [`sum`].
#[inline(always)]
pub(crate) fn copy_and_sum(bytes: &[u8], target: &mut [u8]) -> u64 {
    // The sum has the longer chain of dependencies, so it starts first.
    let sum = sum(bytes);
    target.copy_from_slice(bytes);
    sum
}

/// Folds a sum to 16 bits. Data that holds its own checksum folds to `0xffff`.
#[inline(always)]
pub(crate) fn fold(sum: u64) -> u16 {
    // Adding the rotated value leaves both halves and their carry in the upper half.
    fold_short((sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32)
}

/// As [`fold`], for a sum that fits 32 bits.
#[inline(always)]
pub(crate) fn fold_short(sum: u32) -> u16 {
    (sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16
}

/// Whether `bytes` hold their own checksum, if `rest` is added to them.
#[inline(always)]
pub(crate) fn is_valid(bytes: &[u8], rest: u32) -> bool {
    let (sum, carry) = swapped_sum(bytes).overflowing_add(rest.swap_bytes().into());
    fold(sum + u64::from(carry)) == 0xffff
}

/// The sum of `bytes` as little-endian words, which is the other with its two bytes swapped.
#[inline(always)]
fn swapped_sum(bytes: &[u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if bytes.len() >= VECTOR_LEN && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { vector_sum(bytes) };
    }
    word_sum(bytes)
}

#[inline(always)]
fn word_sum(bytes: &[u8]) -> u64 {
    let word = |word: &[u8; 8]| u128::from(u64::from_le_bytes(*word));
    let (blocks, rest) = bytes.as_chunks::<32>();
    let mut sum: u128 = 0;
    for block in blocks {
        sum += block.as_chunks().0.iter().map(word).sum::<u128>();
    }
    if !rest.is_empty() {
        let (words, tail) = rest.as_chunks::<8>();
        sum += words.iter().map(word).sum::<u128>();
        sum += u128::from(match bytes.last_chunk() {
            Some(last) => u64::from_le_bytes(*last).unbounded_shr(64 - 8 * tail.len() as u32),
            None => tail.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte)),
        });
    }
    let (sum, carry) = (sum as u64).overflowing_add((sum >> 64) as u64);
    sum + u64::from(carry)
}

/// Written so that the compiler keeps the lanes in vector registers.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn vector_sum(bytes: &[u8]) -> u64 {
    let (words, _) = bytes[..bytes.len() & !63].as_chunks::<8>();
    let halves = |word: &[u8; 8]| {
        let word = u64::from_le_bytes(*word);
        (word & 0xffff_ffff) + (word >> 32)
    };
    words.iter().map(halves).sum::<u64>() + u64::from(fold(word_sum(&bytes[words.len() * 8..])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_alignment_agrees_with_adding_word_by_word() {
        let mut random = fastrand::Rng::with_seed(1);
        let noise: Vec<u8> = (0..65_540).map(|_| random.u8(..)).collect();
        for data in [noise, vec![0xff; 65_540], vec![0; 65_540]] {
            for (start, len) in (0..4).flat_map(|start| (0..400).chain([1460, 65_535]).map(move |len| (start, len))) {
                let bytes = &data[start..start + len];
                let expected = bytes.chunks(2).fold(0u16, |sum, pair| {
                    let (sum, carry) = sum.overflowing_add(u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
                    sum + u16::from(carry)
                });
                assert_eq!(fold(sum(bytes)), expected, "{len} bytes from {start}");
            }
        }
    }
}
