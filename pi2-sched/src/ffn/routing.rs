//! A call's routes, checked and arranged by expert.

use pi2_kernels::{Input, InputGroup};

use crate::error::Error;
use crate::ffn::Route;
use crate::memory::Arena;

/// Room for the routes of one call.
pub(crate) struct Table {
    /// For each expert and token, one more than the position of its route, or zero.
    cells: &'static mut [u32],
}

impl Table {
    /// A pack without experts needs no room.
    pub fn carve(arena: &mut Arena, experts: u64, tokens: usize) -> Self {
        let cells = if experts > 1 { experts.saturating_mul(tokens as u64) } else { 0 };
        Self { cells: arena.plain(cells) }
    }

    pub fn fill(
        &mut self,
        routes: Option<&[Route]>,
        experts: usize,
        tokens: usize,
    ) -> Result<(), Error> {
        let routes = match (routes, experts) {
            (None, 1) => return Ok(()),
            (None, _) => return Err(Error::Invalid("a layer of several experts needs routes")),
            (Some(_), 1) => return Err(Error::Invalid("a layer of one bank takes no routes")),
            (Some(routes), _) => routes,
        };
        let cells = &mut self.cells[..experts * tokens];
        cells.fill(0);
        for (index, route) in routes.iter().enumerate() {
            let (expert, token) = (route.expert as usize, route.token as usize);
            if expert >= experts || token >= tokens {
                return Err(Error::Route(index, "names a token or an expert that does not exist"));
            }
            if core::mem::replace(&mut cells[expert * tokens + token], index as u32 + 1) != 0 {
                return Err(Error::Route(index, "repeats an earlier one; add their weights"));
            }
        }
        Ok(())
    }

    /// The view of `routes`, which the table was last filled from.
    pub fn routing<'a>(&'a self, routes: Option<&'a [Route]>, tokens: usize) -> Routing<'a> {
        Routing { cells: self.cells, routes, tokens }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Routing<'a> {
    cells: &'a [u32],
    routes: Option<&'a [Route]>,
    tokens: usize,
}

/// A token that an expert takes.
#[derive(Clone, Copy)]
pub(crate) struct Taken {
    pub token: usize,
    /// The position of its route, or of the token if the call has no routes.
    pub route: usize,
    pub weight: f32,
}

impl Routing<'_> {
    pub fn has_routes(self) -> bool {
        self.routes.is_some()
    }

    pub fn get(self, expert: usize, token: usize) -> Option<Taken> {
        let Some(routes) = self.routes else {
            return Some(Taken { token, route: token, weight: 1.0 });
        };
        let route = (self.cells[expert * self.tokens + token] as usize).checked_sub(1)?;
        Some(Taken { token, route, weight: routes[route].weight })
    }

    /// The tokens that `expert` takes, in order.
    pub fn taken(self, expert: usize) -> impl Iterator<Item = Taken> + Clone {
        (0..self.tokens).filter_map(move |token| self.get(expert, token))
    }

    pub fn is_used(self, expert: usize) -> bool {
        self.taken(expert).next().is_some()
    }

    /// How many tokens the experts take between them.
    pub fn len(self) -> usize {
        self.routes.map_or(self.tokens, <[Route]>::len)
    }
}

/// Copies `tokens` of `groups`, which are `width` wide, to the start of `scratch`.
pub(crate) fn gather<'s>(
    groups: &[InputGroup],
    width: usize,
    tokens: impl Iterator<Item = usize>,
    scratch: &'s mut [InputGroup],
) -> Result<Input<'s>, Error> {
    let stride = InputGroup::needed(1, width);
    let copies = scratch.chunks_mut(stride).zip(tokens);
    let count =
        copies.map(|(to, token)| to.copy_from_slice(&groups[token * stride..][..stride])).count();
    Ok(Input::new(&scratch[..count * stride], width)?)
}
