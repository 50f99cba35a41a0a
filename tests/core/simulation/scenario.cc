#include "tests/core/simulation/scenario.h"

#include <algorithm>
#include <array>

#include "tests/core/seeds.h"

namespace rdmap2p::simulation {
namespace {

constexpr std::array kAlgorithms{"auto", "binomial", "chain", "tree", "sequential"};
constexpr std::array kFaults{"kill", "freeze", "isolate", "cancel", "slow",
                             "rot",  "break",  "cut",     "damage"};

// Most corners are in small groups, which are also quick.
uint32_t random_size(Dice& dice) {
  if (dice.chance(0.02)) return 256;
  if (dice.chance(0.08)) return dice.between(33, 255);
  return dice.between(2, dice.chance(0.6) ? 9 : 32);
}

Fault random_fault(Dice& dice, const Scenario& scenario) {
  using Kind = Fault::Kind;
  Fault fault{static_cast<Kind>(dice.below(kFaults.size())), dice.below(scenario.nodes.size()),
              dice.chance(0.1) ? 0 : 1.2 * dice.fraction()};
  if (!scenario.faults.empty() && dice.chance(0.4)) {
    // While the last fault is being repaired: at once, or when it has just been noticed.
    const double wait = dice.chance(0.3) ? kFailureTimeout : 0;
    fault.at = scenario.faults.back().at + (wait + 0.02 * dice.fraction()) / scenario.copy_seconds;
  }
  const bool needs_checksums = fault.kind == Kind::kRot || fault.kind == Kind::kDamage;
  if (needs_checksums && !scenario.verify) fault.kind = Kind::kKill;
  if (fault.kind == Kind::kFreeze) {
    fault.amount = kFailureTimeout * (dice.chance(0.5) ? 0.15 : 3) * dice.fraction();
  }
  if (fault.kind == Kind::kSlow) fault.amount = 0.1 + 0.5 * dice.fraction();
  if (fault.kind == Kind::kDamage) fault.amount = dice.chance(0.5) ? 1 : 0.2 * dice.fraction();
  return fault;
}

}  // namespace

Scenario healthy_scenario(Algorithm algorithm, uint32_t nodes, uint64_t blocks) {
  Scenario scenario;
  scenario.algorithm = algorithm;
  scenario.bytes = blocks * scenario.block_size;
  scenario.nodes.resize(nodes);
  scenario.nodes[0].source = true;
  return scenario;
}

Scenario random_scenario(uint64_t seed) {
  Dice dice(seed);
  const uint32_t size = random_size(dice);
  const uint64_t blocks = dice.between(1, dice.chance(0.2) ? 6 : std::min(400U, 12000 / size));
  const auto algorithm = static_cast<Algorithm>(seed % kAlgorithms.size());
  Scenario scenario = healthy_scenario(algorithm, size, blocks);
  scenario.seed = seed;
  scenario.bytes -= dice.below(scenario.block_size);
  scenario.copy_seconds = std::min(0.2 + 12 * dice.fraction(), 0.05 * static_cast<double>(blocks));
  scenario.jitter = dice.fraction();
  scenario.lanes = dice.chance(0.7) ? 1 : dice.between(2, 3);
  scenario.window = dice.chance(0.1) ? 256 : dice.between(1, 16);
  scenario.depth = dice.between(1, 4);
  scenario.verify = dice.chance(0.85);
  scenario.lend = dice.chance(0.5);
  scenario.published = dice.chance(0.5);

  const double late = dice.chance(0.35) ? dice.fraction() : 0;
  const double old = dice.chance(0.2) ? 0.5 : 0;
  const double leeches = dice.chance(0.15) ? 0.3 : 0;
  for (Participant& node : scenario.nodes) {
    if (node.source) continue;
    if (dice.chance(late)) node.joins_at = dice.chance(0.3) ? 0.001 : 1.5 * dice.fraction();
    if (dice.chance(old)) node.old_blocks = std::min(1.0, 1.2 * dice.fraction());
    node.relays = !dice.chance(leeches);
  }
  for (uint64_t more = dice.chance(0.35) ? dice.between(1, 3) : 0; more > 0; --more) {
    scenario.nodes[dice.below(size)] = Participant{true};
  }

  for (uint64_t count = dice.below(7 + size / 8); count > 0; --count) {
    scenario.faults.push_back(random_fault(dice, scenario));
  }
  return scenario;
}

std::ostream& operator<<(std::ostream& out, const Scenario& scenario) {
  out << kAlgorithms.at(static_cast<size_t>(scenario.algorithm)) << ", " << scenario.nodes.size()
      << " nodes, " << scenario.bytes << " bytes in blocks of " << scenario.block_size
      << ", one copy in " << scenario.copy_seconds << " s, " << scenario.lanes << " lanes, window "
      << scenario.window << ", depth " << scenario.depth;
  for (const Fault& fault : scenario.faults) {
    out << "\n  " << kFaults.at(static_cast<size_t>(fault.kind)) << " node " << fault.node << " at "
        << fault.at * scenario.copy_seconds << " s (" << fault.amount << ")";
  }
  return out;
}

}  // namespace rdmap2p::simulation
