export { MemoryBackend, memoryBackend } from './backends/memory/memory-backend.js';
export type {
  ConformanceCase,
  ConformanceFixture,
  ConformanceLink,
  ConformanceSpace,
  FixtureAbility,
} from './conformance/fixture.js';
export { conformanceCases } from './conformance/suite.js';
