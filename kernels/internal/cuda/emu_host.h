// What the emulator gives the code that it loads. Both sides compile this text.
#ifndef GRAPHOPT_EMU_HOST_H_
#define GRAPHOPT_EMU_HOST_H_

namespace graphopt {

struct EmuHost {
  // Of the thread that is running.
  unsigned thread;
  unsigned block;
  char* shared;

  void (*barrier)(EmuHost*);
  unsigned (*shuffle_xor)(EmuHost*, unsigned value, int mask);
  // Checks and counts an access to global memory. It must not happen if this gives false.
  bool (*touch)(EmuHost*, const void* address, unsigned size, unsigned alignment, int site,
                bool write);
  // A device assert.
  void (*abort)(EmuHost*, const char* message);
};

}  // namespace graphopt

#endif  // GRAPHOPT_EMU_HOST_H_
