//! Groups: which sockets get copies of their datagrams, and when the kernel may be spared them.

mod audience;
mod driver;
mod feed;
mod roll;

pub(crate) use audience::Member;
pub(crate) use driver::Driver;
pub(crate) use feed::Judges;
pub(crate) use roll::Roll;
