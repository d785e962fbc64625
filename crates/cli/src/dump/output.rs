//! The pcapng stream.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::{PcapNgWriteError, PcapNgWriter};
use rustix::net::{AddressFamily, SocketType, netdevice};
use sidelane_stats::Captured;

/// The values of `epb_flags`.
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;
const SNAPLEN: u32 = 256 << 10;

pub struct Output {
    writer: PcapNgWriter<BufWriter<File>>,
    /// The indices of the interfaces that have been described, in that order.
    interfaces: Vec<u32>,
}

impl Output {
    /// Opens a file, a FIFO or `-`. A FIFO waits here for its reader.
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = if path == Path::new("-") {
            io::stdout().as_fd().try_clone_to_owned()?.into()
        } else {
            // The frames carry the applications' data.
            File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?
        };
        if file.is_terminal() {
            return Err(io::Error::other("it is a terminal; pipe it to `tshark -r -`"));
        }
        let writer = PcapNgWriter::new(BufWriter::with_capacity(256 << 10, file)).map_err(unwrap_io)?;
        Ok(Self { writer, interfaces: Vec::new() })
    }

    pub fn write(&mut self, about: Captured, frame: &[u8]) -> io::Result<()> {
        let block = EnhancedPacketBlock {
            interface_id: self.describe(about.interface)?,
            timestamp: about.time,
            original_len: frame.len() as u32,
            data: frame[..frame.len().min(SNAPLEN as usize)].into(),
            options: vec![EnhancedPacketOption::Flags(if about.outbound { OUTBOUND } else { INBOUND })],
        };
        self.writer.write_pcapng_block(block).map(drop).map_err(unwrap_io)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.writer.get_mut().flush()
    }

    /// The stream's number for an interface.
    fn describe(&mut self, index: u32) -> io::Result<u32> {
        if let Some(id) = self.interfaces.iter().position(|known| *known == index) {
            return Ok(id as u32);
        }
        let name = interface_name(index).unwrap_or_else(|| format!("if{index}"));
        let options = vec![
            InterfaceDescriptionOption::IfName(name.into()),
            InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
        ];
        let block = InterfaceDescriptionBlock { linktype: DataLink::ETHERNET, snaplen: SNAPLEN, options };
        self.writer.write_pcapng_block(block).map_err(unwrap_io)?;
        self.interfaces.push(index);
        Ok(self.interfaces.len() as u32 - 1)
    }
}

fn unwrap_io(error: PcapNgWriteError) -> io::Error {
    if let PcapNgWriteError::Io(error) = error { error } else { io::Error::other(error) }
}

pub fn interface_index(name: &str) -> Option<u32> {
    netdevice::name_to_index(rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None).ok()?, name).ok()
}

fn interface_name(index: u32) -> Option<String> {
    netdevice::index_to_name(rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None).ok()?, index).ok()
}
