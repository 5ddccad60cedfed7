# Builds one library. libraries.py sets the variables, and runs this from the repository's root.
OBJECTS := $(SOURCES:%=$(FOLDER)/%.o)

.DELETE_ON_ERROR:

$(FOLDER)/$(LIBRARY): $(OBJECTS) $(FOLDER)/link_inputs
	@echo "linking $(LIBRARY)"
	@$(CXX) -shared -s -o $@ $(OBJECTS) -Wl,-soname,$(LIBRARY),--no-undefined $(LINK_FLAGS)

$(FOLDER)/%.cc.o: %.cc
	@echo "compiling $<"
	@mkdir -p $(@D)
	@$(CXX) $(FLAGS) -MMD -MP -MF $@.d -c $< -o $@

# ptxas merely mentions a spill or a serialized wgmma, though either costs a kernel its speed.
# Its whole report stays beside the object, in build/libqgemm-*/.
$(FOLDER)/%.cu.o: %.cu
	@echo "compiling $<"
	@mkdir -p $(@D)
	@$(NVCC) $(FLAGS) -Xptxas -v -MMD -MP -MF $@.d -c $< -o $@ 2>$@.log || { cat $@.log >&2; exit 1; }
	@! grep -B1 -E '[1-9][0-9]* bytes spill|wgmma.*serialized' $@.log >&2 || \
		{ echo "$<: error: a kernel spills registers or serializes wgmma" >&2; exit 1; }

-include $(OBJECTS:=.d)
