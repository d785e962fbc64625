//! Takes a packet through a base chain, by every way that it may go.

use std::fmt;
use std::sync::Arc;

use crate::packet::Packet;
use crate::rule::{Base, Chain, Element, Rule, Set, Step, Test, Value, Verdict};
use crate::truth::Truth::{self, Maybe, No, Yes};

/// The most rules that one packet is taken through. Jumps can make their number grow exponentially.
const MOST_RULES: usize = 50_000;
/// The most chains within each other. nftables allows 16.
const MOST_DEPTH: usize = 32;

/// The parts of a policy that may be huge, and so are fetched only as a judgement needs them.
pub trait Facts {
    /// A chain's rules, if they can be read.
    fn rules(&mut self, chain: &Arc<Chain>) -> Option<Arc<[Rule]>>;

    /// What a set has for a key.
    fn element(&mut self, set: &Arc<Set>, key: &[u8]) -> Element;
}

/// Names a rule.
#[derive(Clone, PartialEq)]
struct Place {
    chain: Arc<Chain>,
    position: usize,
    handle: Option<u64>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rule {}", self.position)?;
        self.handle.map_or(Ok(()), |handle| write!(f, " (handle {handle})"))?;
        write!(f, " of {}", self.chain)
    }
}

pub(crate) struct Walk<'a> {
    pub packet: Packet<'a>,
    facts: &'a mut dyn Facts,
    rules_tried: usize,
    /// The last rule that may or may not have sent the packet another way.
    doubt: Option<Place>,
}

impl<'a> Walk<'a> {
    pub fn new(packet: Packet<'a>, facts: &'a mut dyn Facts) -> Self {
        Self { packet, facts, rules_tried: 0, doubt: None }
    }

    pub fn base(&mut self, base: &Base) -> Result<(), String> {
        self.doubt = None;
        match self.chain(&base.chain, Yes, 0)? & base.drops.into() {
            No => Ok(()),
            reached => Err(self.object(format_args!("the policy of {}", base.chain), reached, Yes, "drop")),
        }
    }

    /// Whether a packet that enters the chain comes back from it.
    fn chain(&mut self, chain: &Arc<Chain>, entered: Truth, depth: usize) -> Result<Truth, String> {
        let rules = self.facts.rules(chain).ok_or_else(|| format!("{chain} cannot be read"))?;
        let (mut goes_on, mut returns) = (Yes, No);
        for (rule, position) in rules.iter().zip(1..) {
            self.rules_tried += 1;
            if self.rules_tried > MOST_RULES || depth > MOST_DEPTH {
                return Err(format!("{chain} lies behind too many rules or jumps to be judged"));
            }
            let place = || Place { chain: chain.clone(), position, handle: rule.handle };
            let reached = entered & goes_on;
            let (matches, verdict) = self.rule(rule, reached, &place)?;
            if matches == Maybe && !matches!(verdict, Verdict::Continue | Verdict::Drop) {
                self.doubt = Some(place());
            }
            // Whether a packet that matches leaves this chain here, and whether for its caller.
            let (leaves, is_back) = match verdict {
                Verdict::Continue => continue,
                Verdict::Drop => return Err(self.object(place(), reached, matches, "drop")),
                Verdict::Accept => (Yes, No),
                Verdict::Return => (Yes, Yes),
                Verdict::Jump(target) => (!self.chain(&target, reached & matches, depth + 1)?, No),
                Verdict::Goto(target) => (Yes, self.chain(&target, reached & matches, depth + 1)?),
            };
            returns = returns | (goes_on & matches & is_back);
            goes_on = goes_on & !(matches & leaves);
            if goes_on == No {
                break;
            }
        }
        Ok(returns | goes_on)
    }

    /// A rule's verdict, and whether a packet that reaches the rule gets it.
    fn rule(&mut self, rule: &Rule, reached: Truth, place: &dyn Fn() -> Place) -> Result<(Truth, Verdict), String> {
        let mut matches = Yes;
        for step in &rule.steps {
            match step {
                Step::If(test) => matches = matches & self.test(test),
                Step::Verdict(verdict) => return Ok((matches, verdict.clone())),
                Step::Map(map, key) => match self.element(map, key) {
                    Element::Absent => break,
                    Element::Present(verdict) => return Ok((matches, verdict)),
                    Element::Unknown => return Err(self.object(place(), reached, Maybe, "apply a verdict map to")),
                },
                Step::Untrack if self.packet.is_past_conntrack => {}
                Step::Untrack => self.packet.is_untracked = self.packet.is_untracked | (reached & matches),
                Step::Act(name, unless) => match matches & !self.test(unless) {
                    No => {}
                    acts => return Err(self.object(place(), reached, acts, &format!("apply `{name}` to"))),
                },
            }
            if matches == No {
                break;
            }
        }
        Ok((No, Verdict::Continue))
    }

    pub fn test(&mut self, test: &Test) -> Truth {
        match test {
            Test::Equal(left, right) => self.packet.value(left).equals(&self.packet.value(right)),
            Test::Within(value, low, high) => self.packet.value(value).is_within(low, high),
            Test::Member(set, key, is_inverted) => match self.element(set, key) {
                Element::Unknown => Maybe,
                element => ((element == Element::Absent) == *is_inverted).into(),
            },
            Test::Tracked => self.packet.is_tracked(),
            Test::Not(test) => !self.test(test),
            Test::All(tests) => tests.iter().fold(Yes, |all, test| if all == No { No } else { all & self.test(test) }),
            Test::Any(tests) => tests.iter().fold(No, |any, test| any | self.test(test)),
            Test::Unknown => Maybe,
        }
    }

    fn element(&mut self, set: &Arc<Set>, key: &Value) -> Element {
        self.packet.value(key).certain().map_or(Element::Unknown, |key| self.facts.element(set, key))
    }

    fn object(&self, what: impl fmt::Display, reached: Truth, matches: Truth, deed: &str) -> String {
        match &self.doubt {
            _ if reached & matches == Yes => format!("{what} would {deed} its packets"),
            Some(doubt) if matches == Yes => format!("{what} may {deed} its packets, depending on {doubt}"),
            _ => format!("{what} may {deed} its packets"),
        }
    }
}
