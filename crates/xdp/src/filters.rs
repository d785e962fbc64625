//! The table of filters: which lane gets the frames that belong to no steered flow.

use std::collections::HashMap;

use aya::maps::{Array, Map, MapData};
use sidelane_ring::Class;

use crate::error::{Doing, Error};

// The indices of `maps.h`, after one for each EtherType.
const PROTOCOLS: u32 = 1 << 16;
const ALL: u32 = PROTOCOLS + 256;
const ANY: u32 = ALL + 1;
const PORTS: u32 = ANY + 1;
const NOTED: u32 = PORTS + 1;

const ACTION: &str = "edit the table of filters";

pub(crate) struct Filters {
    /// Each entry is a lane's number plus one, or zero.
    table: Array<MapData, u32>,
    holders: HashMap<u32, u32>,
}

impl Filters {
    pub fn new(table: Map) -> Result<Self, Error> {
        Ok(Self { table: table.try_into().doing(ACTION)?, holders: HashMap::new() })
    }

    /// Gives a class to a lane. Returns false if another lane has it.
    pub fn claim(&mut self, class: Class, lane: u32) -> Result<bool, Error> {
        let index = match class {
            Class::EtherType(number) => number.into(),
            Class::Protocol(number) => PROTOCOLS + u32::from(number),
            Class::All => ALL,
        };
        if *self.holders.entry(index).or_insert(lane) != lane {
            return Ok(false);
        }
        // Until the first claim, the program spares the host's packets these lookups.
        self.table.set(ANY, 1, 0).and_then(|()| self.table.set(index, lane + 1, 0)).doing(ACTION).map(|()| true)
    }

    /// Leaves a lane's classes to the kernel.
    pub fn release(&mut self, lane: u32) {
        for (index, _) in self.holders.extract_if(|_, holder| *holder == lane) {
            // Writing within an array cannot fail.
            let _ = self.table.set(index, 0, 0);
        }
    }

    /// Has the program look for steered ports. Until then it spares the host's packets that second lookup.
    pub fn expect_ports(&mut self) -> Result<(), Error> {
        self.table.set(PORTS, 1, 0).doing(ACTION)
    }

    /// Has the program beside native XDP look for noted flows. Until then it spares the host's packets its lookup.
    pub fn expect_notes(&mut self) -> Result<(), Error> {
        self.table.set(NOTED, 1, 0).doing(ACTION)
    }
}
