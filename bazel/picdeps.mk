# Position-independent copies of protobuf, Abseil and re2, from the distribution's sources.
# liboffload links them statically and hides them, so that it can share a process with any other
# gRPC or protobuf. The distribution's own archives cannot go into a shared library.
P := $(wildcard protobuf-*/)
A := $(wildcard abseil-*/)
R := $(wildcard re2-*/)
NOT := grep -vE 'test|benchmark|mock|fuzz|/compiler/|protobuf/util/|/log/|gentables|print_hash_of|_win|matchers'
NOT += | grep -vE '/(api|duration|empty|field_mask|source_context|struct|timestamp|type|wrappers)[.]pb'
SRCS := $(shell find $(P)src/google/protobuf $(A)absl $(R)re2 $(R)util/rune.cc $(R)util/strutil.cc -name '*.cc' | sort -r | $(NOT))
SRCS += $(P)src/google/protobuf/stubs/bytestream.cc
TABLES := perl_groups.o unicode_groups.o unicode_casefold.o
CXX := /usr/bin/g++
CXXFLAGS := -std=c++17 -O2 -DNDEBUG -fPIC -DHAVE_ZLIB=1 -ffunction-sections -fdata-sections -w -I$(P)src -I$(A) -I$(R)
CXXFLAGS += $(PIC_FLAGS)

OBJECTS := $(sort $(SRCS:.cc=.o))
HEADERS := algorithm array atomic chrono cmath functional iostream map memory mutex optional random \
  set sstream string string_view unordered_map unordered_set variant vector

libpicdeps.a: $(OBJECTS)
	ar x /usr/lib/$$($(CXX) -dumpmachine)/libre2.a $(TABLES)
	rm -f $@
	ar qcs $@ $^ $(TABLES)

# Reading the standard headers once saves about half of the time.
standard.h.gch:
	printf '#include <%s>\n' $(HEADERS) >standard.h
	$(CXX) $(CXXFLAGS) -x c++-header standard.h

# No step runs this code, which takes long to optimize.
SELDOM_RUN := $(R)% $(addprefix $(A)absl/,debugging/% flags/% random/% time/internal/%) \
  $(addprefix $(P)src/google/protobuf/,descriptor% dynamic_message% extension_set% text_format%)

$(OBJECTS): %.o: %.cc standard.h.gch
	$(CXX) $(CXXFLAGS) $(if $(filter $(SELDOM_RUN),$@),-Og) -include standard.h -c $< -o $@
	echo "$$(find . -name '*.o' | wc -l) of $(words $(OBJECTS)) files"
